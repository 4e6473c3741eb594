"""Trains an equivariant force field on copper clusters, and gives its forces error bars."""
