"""Linear expressions with real coefficients, over CP-SAT's integer variables."""

from collections.abc import Iterable

from ortools.sat.python import cp_model

ONE = -1


class Linear(dict[int, float]):
    """A coefficient per variable number, and the constant under `ONE`."""

    def add(self, other: "Linear", scale: float = 1) -> "Linear":
        """In place."""
        if scale:
            for variable, coefficient in other.items():
                self[variable] = self.get(variable, 0) + coefficient * scale
        return self

    def __add__(self, other: "Linear") -> "Linear":
        return Linear(self).add(other)

    def __sub__(self, other: "Linear") -> "Linear":
        return Linear(self).add(other, -1)

    def __mul__(self, scale: float) -> "Linear":
        return Linear().add(self, scale)


def constant(value: float) -> Linear:
    return Linear({ONE: value})


def total(parts: Iterable[Linear]) -> Linear:
    result = Linear()
    for part in parts:
        result.add(part)
    return result


class Builder:
    """Each constraint names the unit in which its coefficients are rounded to integers."""

    def __init__(self) -> None:
        self.model = cp_model.CpModel()
        self._variables: list[cp_model.IntVar] = []
        self._limits: list[int] = []

    def copy(self) -> "Builder":
        other = Builder()
        other.model = self.model.clone()
        other._variables, other._limits = list(self._variables), list(self._limits)
        return other

    def integer(self, most: int) -> Linear:
        self._variables.append(self.model.new_int_var(0, most, ""))
        self._limits.append(most)
        return Linear({len(self._variables) - 1: 1})

    def one_of(self, count: int, chosen: Linear) -> list[Linear]:
        """Booleans that add up to `chosen`."""
        if count == 1:
            return [chosen]
        options = [self.integer(1) for _ in range(count)]
        self.equal(total(options), chosen)
        return options

    def equal(self, left: Linear, right: Linear) -> None:
        self.model.add(self._rounded(left - right, 1) == 0)

    def at_least(self, left: Linear, right: Linear, unit: float = 1) -> None:
        self.model.add(self._rounded(left - right, unit) >= 0)

    def maximum(self, parts: list[Linear], unit: float) -> Linear:
        """Something no less than any part, which equals the largest wherever less is better."""
        if all(set(part) <= {ONE} for part in parts):
            return constant(max((part.get(ONE, 0) for part in parts), default=0))
        most = max(self._most(part) for part in parts)
        bound = self.integer(min(int(most / unit) + sum(map(len, parts)) * 64, 2**40)) * unit
        for part in parts:
            self.at_least(bound, part, unit)
        return bound

    def minimise(self, objective: Linear, unit: float) -> None:
        self.model.minimize(self._rounded(objective, unit))

    def hint(self, solver: cp_model.CpSolver) -> None:
        for variable in self._variables:
            self.model.add_hint(variable, solver.value(variable))

    def value(self, solver: cp_model.CpSolver, expression: Linear) -> float:
        return sum(
            c * (1 if v == ONE else solver.value(self._variables[v])) for v, c in expression.items()
        )

    def _most(self, expression: Linear) -> float:
        return sum(c * (1 if v == ONE else self._limits[v]) for v, c in expression.items() if c > 0)

    def _rounded(self, expression: Linear, unit: float) -> cp_model.LinearExpr:
        terms = [(v, round(c / unit)) for v, c in expression.items() if v != ONE]
        variables = [self._variables[v] for v, coefficient in terms if coefficient]
        summed = cp_model.LinearExpr.weighted_sum(variables, [c for _, c in terms if c])
        return summed + round(expression.get(ONE, 0) / unit)
