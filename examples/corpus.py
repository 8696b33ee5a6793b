"""Real text that needs no download: Python's language reference."""

from pydoc_data.topics import topics


def lines():
    """Its lines of prose."""
    found = {line.strip() for topic in topics.values() for line in topic.splitlines()}
    return sorted(line for line in found if sum(map(str.isalpha, line.split())) >= 4)


def tokenized_lines(tokenizer, longest):
    """As a data set for `DataCollatorForLanguageModeling`."""
    encoded = tokenizer(lines(), truncation=True, max_length=longest)["input_ids"]
    return [{"input_ids": ids} for ids in encoded]


def preferences():
    """A line's true ending is preferred to the same words in reverse."""
    for words in map(str.split, lines()):
        prompt, ending = " ".join(words[:2]), words[2:]
        chosen, rejected = " " + " ".join(ending), " " + " ".join(reversed(ending))
        yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}
