"""One module an engine, each imported only in that engine's worker.

A module has a class `Engine(row, threads, **settings)`, with a method for each task that it competes in:

    generate(prompts, new_tokens, options, seed, on_token) -> the new ids of each prompt of ids
    translate(texts, options), summarize(texts, new_tokens, options) -> texts
    embed(texts) -> [text, width], mean-pooled;  classify(images) -> the best label of each

`options` has transformers' names. `on_token`, if it is given, is called as the tokens arrive.
"""
