"""Mirada against the fastest engines, interleaved. See README.md in this folder."""
