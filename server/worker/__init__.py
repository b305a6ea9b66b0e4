"""The worker that runs inside a sandbox, where this package is called `_reprise`.

Every sandbox pays to compile each module that it loads, so modules are imported at first need.
"""
