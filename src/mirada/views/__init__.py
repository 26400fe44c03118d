"""Results as pictures. A view takes only data, never a model."""
