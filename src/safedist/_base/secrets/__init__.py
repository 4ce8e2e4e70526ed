"""Finding secrets in text that will be printed, stored or sent.

Text is cleaned where it enters safedist, in the process that knows the values: an exception, a line
of source, a thread's name. So the store, the black box and every report get only clean text.
"""
