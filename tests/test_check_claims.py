"""Comparing claims with results, and finding ids: the parts that are pure functions."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.core.checks import Claim
from treadle.knowledge.checks.amounts import Amount, amount_of, compare
from treadle.knowledge.checks.claims import check_claims
from treadle.knowledge.checks.evidence import Result
from treadle.knowledge.checks.ids import cited_ids, unknown_ids
from treadle.knowledge.checks.units import unit_of

M, C, U = "matched", "contradicted", "unsourced"
TABLE = {"columns": ["region", "revenue"], "rows": [["EU", 1200.5], ["US", 900]]}


def status(results, claim, source=""):
    name, _, rest = claim.partition(" = ")
    value, _, units = rest.partition(" ")
    results = [
        each
        if isinstance(each, Result)
        else Result(seq, "probe", each if isinstance(each, str) else json.dumps(each))
        for seq, each in enumerate(results, 1)
    ]
    return check_claims([Claim(name, value, units, source)], value, results, 0.005)[0][0].status


CASES = [
    ("distance = 12.3 km", "distance = 12300 m", M),
    ("distance = 12.3 km", "distance = 12.3 m", C),
    ("distance = 12.3 km", "distance = 12.3 kg", U),
    ("distance = 12.3 km", "height = 12.3 km", U),
    ("distance = 12.3 km", "distance = 12300", U),
    ("distance = 12.3 km", "distance = 12.34 km", M),
    ("distance = 2.3 km", "distance = 2.34 km", U),
    ("latency: 1,200 ms, size: 3 MB", "latency = 1.2 s", M),
    ("latency: 1,200 ms, size: 3 MB", "size = 3000 kB", M),
    ("max latency: 9 ms", "latency = 9 ms", U),
    ("latency: 9 ms", "max latency = 9 ms", U),
    ("The speed is 36 km/h.", "speed = 10 m/s", M),
    ("temperature: 20 °C", "temperature = 68 F", M),
    ("temperature: 20 °C", "temperature = 20 F", C),
    ("change: -5.2%", "change = 5.2 %", C),
    ("price: $1,299.99 each", "price = 1299.99 USD", M),
    ("price: €5", "price = 5 USD", U),
    ("revenue: $1.2M", "revenue = 1200000 USD", M),
    ("date: 2024-05-01", "date = 2024", U),
    ("version: 1.2.3", "version = 1.2", U),
    ("mass: 12,5 kg", "mass = 12.5 kg", U),
    ("range: 10-20", "range = 15", U),
    ("rows: 5 in total", "rows = 5", M),
    ("total: 5 apples", "total = 5 oranges", U),
    ("{'mean': np.float64(2.519)}", "average = 2.5", M),
    ("EU: revenue = 5\nUS: revenue = 7", "EU revenue = 7", C),
    ("| city | size_km |\n|---|---|\n| Oslo | 454 |\n| Rome | 1285 |", "Oslo size = 454 km", M),
    ('note\n{"count": 3}\n[Exit code 0]', "count = 4", C),
    ("42", "probe = 42", M),
    ("42", "age = 42", U),
    ({"ratio": 2.519}, "ratio = 2.5", M),
    ({"ratio": 2.549}, "ratio = 2.50", C),
    ({"errors": 0.4}, "errors = 0", U),
    ({"year": 2024}, "year = 2025", C),
    ({"orders": 1234}, "orders = 1200", U),
    ({"orders": 1234}, "orders = 1.2 thousand", M),
    ({"orders": 1234}, "number of orders = 1234 orders", M),
    ({"orders": 1400}, "orders = 1000", C),
    ({"rating": 4}, "rate = 4", U),
    ({"churn": 0.125}, "churn = 12.5 %", M),
    ({"churn": 0.125}, "churn = 20 %", C),
    ({"churn_pct": 12.5}, "churn = 0.125", M),
    ({"latency_ms": 1200}, "latency = 1.2 s", M),
    ({"latency_ms": 1200}, "latency_s = 1200", C),
    ({"duration": 120}, "duration = 2 min", U),
    ({"price_cents": 1250}, "price = 12.5 USD", M),
    ({"revenue": 1234567}, "revenue = 1.2 million USD", M),
    ({"trip": {"distance": {"value": 5, "unit": "mi"}}}, "trip distance = 8.05 km", M),
    ({"distance": 5, "distance_unit": "mi", "stops": 2}, "distance = 5 km", C),
    ({"total": 5, "items": 2, "currency": "EUR"}, "total = 5 USD", U),
    ([{"name": "mass", "value": 2, "unit": "kg"}], "mass = 2000 g", M),
    ({"previous": {"price": 5}}, "price = 6", U),
    ({"region": "US", "revenue": 5}, "EU revenue = 5", U),
    ({"body": '{"stock": 7}'}, "stock = 7", M),
    ({"active": True}, "active = 1", U),
    (TABLE, "EU revenue = 1200.5 EUR", M),
    (TABLE, "EU revenue = 900", C),
    (TABLE, "revenue = 900", M),
    (TABLE, "revenue = 2100.5", U),
    (TABLE, "total revenue = 900", U),
    ([{"year": 2023, "sales": 5}, {"year": 2024, "sales": 7}], "sales 2024 = 5", C),
]


def test_a_claim_is_called_right_or_wrong_only_on_good_grounds():
    got = [(result, claim, status([result], claim)) for result, claim, _ in CASES]
    assert [each for each, wanted in zip(got, CASES, strict=True) if each != wanted] == []


def test_several_results():
    def sales(seq, region, value, **more):
        return Result(seq, "sales", f'{{"revenue": {value}}}', f'{{"region": "{region}"}}', **more)

    both = [sales(1, "EU", 5), sales(2, "US", 8)]
    assert [status(both, f"EU revenue = {n}") for n in (5, 8)] == [M, C]
    assert [status(both, f"revenue = {n}") for n in (5, 13, 40)] == [M, U, C]
    assert status(both, "revenue = 5", "msg:2") == C
    assert status(both, "revenue = 40", "calculated") == U
    assert status([sales(1, "EU", 5, is_error=True)], "revenue = 5") == U


def test_a_true_claim_that_the_answer_does_not_make_is_pointed_out():
    def detail(answer):
        results = [Result(1, "probe", "share: 0.125")]
        return check_claims([Claim("share", "0.125")], answer, results, 0)[0][0].detail

    assert "does not have" in detail("It is 40 %.") and "does not have" not in detail("12.5 %")


@pytest.mark.parametrize("units", ["9**9**9**9", "m**999999999", "(m", "nan", "dB", "m/", "pi"])
def test_what_is_no_unit_is_not_evaluated(units):
    assert unit_of(units).kind == "counted"


SIZES = {
    "length": {"mm": "0.001", "m": "1", "km": "1000", "mi": "1609.344", "ft": "0.3048"},
    "time": {"ms": "0.001", "s": "1", "min": "60", "hours": "3600", "days": "86400"},
    "data": {"B": "1", "kB": "1000", "MiB": "1048576", "Mb": "125000"},
    "money": {"USD": "1", "cents": "0.01", "million USD": "1000000", "$k": "1000"},
    "share": {"%": "0.01", "fraction": "1"},
}
numbers = st.decimals("0.001", "1000000", places=3)
pairs = st.sampled_from(list(SIZES.values())).flatmap(
    lambda sizes: st.tuples(*[st.sampled_from(list(sizes.items()))] * 2)
)
few = settings(max_examples=60)


@few
@given(numbers, pairs, st.integers(2, 9), st.sampled_from((1, -1)))
def test_a_conversion_matches_however_it_is_rounded(number, pair, digits, sign):
    (theirs, size), (ours, other) = pair
    converted = Decimal(f"{sign * number * Decimal(size) / Decimal(other):.{digits - 1}e}")
    assert compare(Amount(converted, ours), Amount(sign * number, theirs), 0) == "same"


@few
@given(numbers, pairs, st.sampled_from(("-1", "0.3", "1.7", "10", "1000")))
def test_a_wrong_conversion_is_different(number, pair, factor):
    (theirs, size), (ours, other) = pair
    wrong = Decimal(f"{number * Decimal(factor) * Decimal(size) / Decimal(other):.6e}")
    assert compare(Amount(wrong, ours), Amount(number, theirs), 0.005) == "different"


@few
@given(numbers, numbers, st.permutations(list(SIZES.values())), st.data())
def test_different_things_are_never_compared(one, other, kinds, data):
    ours, theirs = (data.draw(st.sampled_from(list(kind))) for kind in kinds[:2])
    for found in (one, other):
        assert compare(Amount(one, ours), Amount(found, theirs), 1) == "unclear"


@few
@given(st.integers(-(10**20), 10**20), st.integers(-3, 3))
def test_counts_match_only_if_they_are_equal(count, gap):
    agreement = compare(amount_of(f"{count + gap:,}"), Amount(Decimal(count)), 0.05)
    assert (agreement == "same") == (gap == 0)


@few
@given(st.text('x:= 1.,-e%$km|{}[]"\n°µ/^', max_size=40), st.text(max_size=40))
def test_a_number_under_another_name_is_no_source(text, units):
    assert status([f"x = {text}", {"x": text}], f"other = 1 {units}") == U
    assert status([f"x = {text}", {"x": text}], f"x = 1 {units}") in (M, C, U)


def test_the_usual_shapes_of_ids():
    ids = ["123E4567-E89B-12D3-ABCD-426614174000", "ORD-1042", "INV-2024-07", "cus_9f8a7b"]
    prose = "ISO-8601, SHA-256, COVID-19, mid-2024, revenue_2024, max_tokens, to_base64, 12-345"
    assert cited_ids(f"{prose}: {', '.join(ids)}.", ()) == ids
    assert cited_ids("ticket #12 and 13", [r"#(?P<id>\d+)"]) == ["12"]


def test_an_id_is_known_only_as_a_whole():
    results = [Result(1, "probe", r'{"text": "ord-1042\nORD-777 XORD-555"}')]
    cited = ["ORD-1042", "ORD-104", "ORD-777", "ORD-555"]
    assert unknown_ids(cited, results) == ("ORD-104", "ORD-555")
