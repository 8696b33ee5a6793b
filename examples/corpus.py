"""Real text that needs no download: Python's language reference."""

from pydoc_data.topics import topics


def tokenized_lines(tokenizer, longest):
    """Its lines of prose, as a data set for `DataCollatorForLanguageModeling`."""
    lines = {line.strip() for topic in topics.values() for line in topic.splitlines()}
    prose = sorted(line for line in lines if sum(map(str.isalpha, line.split())) >= 4)
    encoded = tokenizer(prose, truncation=True, max_length=longest)["input_ids"]
    return [{"input_ids": ids} for ids in encoded]
