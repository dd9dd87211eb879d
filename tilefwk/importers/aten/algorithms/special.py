"""Special functions, which all compute in float32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import tilefwk as tw
from tilefwk.frontend.control.recompile import convert
from tilefwk.importers.aten.promotion import as_tensor_of, converted
from tilefwk.importers.aten.rule import Operands, rules
from tilefwk.nn.special import bessel, gamma, incomplete, normal, polynomials


def _in_float32(function: Callable[..., tw.Tensor], *operands: Any) -> tw.Tensor:
    return function(*tw.broadcast_arrays(*(as_tensor_of(x, tw.float32) for x in operands)))


def _polynomial(family: polynomials.Family, is_shifted: bool, x: Any, n: Any) -> Any:
    x, degree = as_tensor_of(x, tw.float32), converted(n, tw.int32)
    if isinstance(degree, tw.Tensor):
        x, degree = tw.broadcast_arrays(x, degree)
    return convert(polynomials.evaluate)(family, x + x - 1 if is_shifted else x, degree)


def _polynomials() -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {}
    for name, family in polynomials.FAMILIES.items():
        op = name.replace("_", "_polynomial_")
        found[f"special_{op}"] = partial(_polynomial, family, False)
        if name.startswith("chebyshev"):
            found[f"special_shifted_{op}"] = partial(_polynomial, family, True)
    return found


_FUNCTIONS: dict[str, Callable[..., tw.Tensor]] = {
    "erfinv": normal.erfinv,
    "special_erfcx": normal.erfcx,
    "special_ndtri": normal.ndtri,
    "lgamma": gamma.gammaln,
    "digamma": gamma.digamma,
    "special_zeta": gamma.zeta,
    "igamma": incomplete.gammainc,
    "igammac": incomplete.gammaincc,
    "i0 special_modified_bessel_i0": partial(bessel.iv, 0),
    "special_i1 special_modified_bessel_i1": partial(bessel.iv, 1),
    "special_spherical_bessel_j0": bessel.spherical_j0,
    **{
        f"special_{name.format(order)}": partial(function, order)
        for order in (0, 1)
        for name, function in {
            "i{}e": bessel.ive,
            "modified_bessel_k{}": bessel.kv,
            "scaled_modified_bessel_k{}": bessel.kve,
            "bessel_j{}": bessel.jv,
            "bessel_y{}": bessel.yv,
        }.items()
    },
}

RULES = rules(
    Operands.AS_GIVEN,
    {
        **{names: partial(_in_float32, function) for names, function in _FUNCTIONS.items()},
        **_polynomials(),
        "polygamma": lambda n, x: _in_float32(partial(gamma.polygamma, n), x),
    },
)
