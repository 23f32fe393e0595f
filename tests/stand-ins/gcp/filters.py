"""The `filter` of Compute Engine's lists."""

import re

from errors import require


def matches(expression, resource):
    tokens = re.findall(r'"[^"]*"|:\*|[()=]|[^\s()=:"]+', expression)

    def take(*wanted):
        return tokens.pop(0) if tokens and (not wanted or tokens[0] in wanted) else None

    def term():
        if take("NOT"):
            return not term()
        if take("("):
            inner = both()
            require(take(")"), f"a bracket is open in {expression}")
            return inner
        value = resource
        for key in take().split("."):
            value = (value or {}).get(key)
        if take(":*"):
            return value is not None
        require(take("="), f"an operator is missing in {expression}")
        return value == take().strip('"')

    # Here OR binds more tightly than AND.
    def either():
        results = [term()]
        while take("OR"):
            results.append(term())
        return any(results)

    def both():
        results = [either()]
        while take("AND"):
            results.append(either())
        return all(results)

    result = not tokens or both()
    require(not tokens, f"{expression} is no filter")
    return result
