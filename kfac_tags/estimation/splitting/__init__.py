"""Splits a batch into parts, each of which stands for the whole.

A part is a micro-batch, one device's share, a sketch, or one batch of a stream. The modules, in the
order in which they build on each other:

    growth, scaling, separability, divisors   learn how a loss adds up its examples
    part                                      runs the loss on one part
    splitter                                  plans a `Split`, or refuses
    parts, split_batch, independent_aux       run a batch part by part, and add up
    subsampling                               chooses a few examples to measure factors on
    streams, joining                          read a loader's batches as the parts of one
"""
