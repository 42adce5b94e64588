"""Other people's formats, each with its importer beside its exporter. A framework is imported only when it is used."""
