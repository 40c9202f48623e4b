"""Keras 2 models: tf-keras reads them and gives the right answers; a translation is folded.

Importing tf-keras takes a second, so these modules are imported only when such a model comes.
"""
