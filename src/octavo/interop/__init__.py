"""Other people's formats, each with its importer beside its exporter. A framework is imported only when it is used.

`sources` picks an importer, and `imported` and `quantized` are what importers share. `target`, `shared_fits` and
`output_casts` are what exporters share.
"""
