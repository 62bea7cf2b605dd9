from impasto.engine.adapters.adapter import adapter_weight_count, build_adapter

__all__ = ["adapter_weight_count", "build_adapter"]
