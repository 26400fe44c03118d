"""One file for each task: text in, result out."""
