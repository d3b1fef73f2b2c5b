"""Update rules, the stages and storage formats around them, and the optimizer classes."""
