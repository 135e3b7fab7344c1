"""The backend that runs a transformers model, on its device, over pages of our own."""
