"""The least that any planner built on `torch.export` must do: `python floor.py CONFIG`."""

import sys
import tomllib
from pathlib import Path

import torch
import transformers


def main(path: str) -> None:
    given = tomllib.loads(Path(path).read_text())
    spec = given["model"]
    config = transformers.AutoConfig.for_model(spec["hf_type"], **spec["args"], use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        tokens = torch.zeros(2, given["batch"]["seq_len"], dtype=torch.int64)
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    dynamic = dict.fromkeys(inputs, (torch.export.Dim.AUTO, torch.export.Dim.AUTO))
    torch.export.export(model, (), inputs, dynamic_shapes=dynamic, strict=False)


if __name__ == "__main__":
    main(sys.argv[1])
