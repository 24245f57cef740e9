"""Programs written against a release, and files stored by it, work in every later one.

Each release_COMMIT folder is frozen: when a test here fails, mend ulpcheck. A new release gets a sibling
folder, which the tests find by its name, with its manual's code, its examples, the output of surface.py, and
samples of any format whose version has changed. Until then, such samples are in release_next.
"""
