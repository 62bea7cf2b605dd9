from impasto.engine.adapters.layers import DoraLayer, column_lengths

__all__ = ["DoraLayer", "column_lengths"]
