"""The worker that runs inside a sandbox, where this package is called `_reprise`.

Every sandbox pays for each module that it loads, so modules are imported at first need. A traceback
names a file without its package (see `boot`), so no two modules share a name.
"""
