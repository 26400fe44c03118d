"""The most that clients may ask for. docs/serving.md states the same figures."""

BODY = 16_000_000  # bytes
BODY_SECONDS = 60
UNREAD_SECONDS = 300  # for which a client may take none of an answer that is waiting for it
NESTING, VALUES = 64, 1_000_000  # of a body's JSON
REQUESTS = 256  # running or waiting at once
INPUTS = 2048  # prompts times n, texts, pictures or masks in one request
MESSAGES = 10_000
CHARACTERS = 2_000_000  # that one request makes a model read
TOKENS = 2**20  # of a completion request's prompts, and all that it may write
WIDTH = 64  # samples or beams of one prompt
STOPS, STOP_LENGTH = 64, 256
BANNED = 1024  # entries in each list of token ids among the decoding options
LIKELIEST = 20  # alternatives to each token in logprobs
TOP = 100  # answers, or words for a mask
LABELS, LABEL_LENGTH = 256, 1000
PIXELS = 50_000_000
