"""SINGD against AdamW on Fashion-MNIST."""
