"""`readmodel`: the inspector of model files. It takes the same flags as Houmo's `readhmm`.

`__main__` starts the process, and `main` is the command. Printing JSON needs only those two.
The other modules are the views for people, and are imported only when one is asked for:

- `pretty` is `--pretty`. It draws on the terminal with `screen`.
- `rows` is `--pretty` for a folder of models, with one row for each.
- `markdown_view` is `--markdown`. It fills in a summary from `modelfmt.markdown`.
- `page` is `--html`. It is built with `markup` and `layer_chart`, and embeds `assets/`.
- `viewmodel`, `summary`, `breakdown` and `padding` compute the figures and phrases that they show.
"""
