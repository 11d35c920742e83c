"""Models that are spread over ranks: grids, sliced layers and pipelines."""
