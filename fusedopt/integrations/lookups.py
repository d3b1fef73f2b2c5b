"""The libraries' classes whose properties and special methods only look values up."""

import functools

# Their `__getattr__` serves every child of a model, and only warns of a setting's old name.
_DIFFUSERS = "diffusers.configuration_utils", "diffusers.models.modeling_utils"


@functools.cache
def only_looks_up(module_name: str | None) -> bool:
    """Whether that holds for the classes of this Python module, such as a model's config."""
    name = module_name or ""
    return name in _DIFFUSERS or (name.startswith("transformers.") and ".configuration_" in name)
