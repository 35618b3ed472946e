"""Language models of transformers: a faster `generate()`, and packed Hugging Face folders."""
