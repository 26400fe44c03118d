"""Looking inside a loaded model: each file here watches it work, or reads its parts, and returns a view."""
