"""Parses untrusted YAML, within limits on its size."""

from typing import Any

import yaml

from impasto_system.documents import check_size_limits

_MAX_YAML_KEYS = 10_000


_MAX_YAML_BYTES = 4 * 2**20


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Up to PyYAML 6.0.3, `<<` keeps duplicate keys, so a few lines can expand to billions.
        super().flatten_mapping(node)
        if len(node.value) > _MAX_YAML_KEYS:
            raise ValueError("it is too large")


def load_yaml(text: str) -> Any:
    """Parse untrusted YAML. Every fault is a ValueError."""
    try:
        return check_size_limits(_Loader(text).get_single_data(), _MAX_YAML_BYTES)
    except yaml.YAMLError as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from error
    except RecursionError:
        raise ValueError("its lists or tables are nested too deeply") from None
    except (LookupError, AttributeError, TypeError, OverflowError) as error:
        # PyYAML does not check the text after a tag such as !!bool.
        raise ValueError("a value is not of the type that it claims") from error
