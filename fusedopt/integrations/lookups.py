"""The libraries' classes whose properties and special methods only look values up."""

# Their `__getattr__` serves every child of a model, and only warns of a setting's old name.
_DIFFUSERS = "diffusers.configuration_utils", "diffusers.models.modeling_utils"


def only_looks_up(module_name: str) -> bool:
    """Whether that holds for the classes of this Python module, such as the base of all configs."""
    is_config = module_name.endswith(".configuration_utils")
    return module_name in _DIFFUSERS or (is_config and module_name.startswith("transformers."))
