"""The entry points `fit` and `solve`, their result, and its serialization."""
