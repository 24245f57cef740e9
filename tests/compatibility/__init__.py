"""Programs written against a release, and files stored by it, work in every later one.

Each release_COMMIT folder is frozen: when a test here fails, mend ulpcheck. A new release gets a sibling
folder, which the tests find by its name, with samples of any format whose version has changed. Its manual's
code, its examples and the output of surface.py replace those of the release before.
"""
