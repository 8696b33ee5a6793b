"""All that shardplan knows of transformers, PEFT and the Hugging Face hub."""
