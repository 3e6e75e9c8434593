"""Turns a history of records into a static site that opens from disk.

`build` reads the records and publishes the files that `pages` renders. Each page has a module that
prepares its data, and a Jinja template of the same subject in `templates/`. The scripts in
`assets/` only filter, search and look up what the build has already worked out: no verdict is
decided in the browser. Nothing here imports torch or a case.
"""
