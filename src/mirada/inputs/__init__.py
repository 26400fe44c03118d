"""What users bring: text to tokenize, and conversations."""
