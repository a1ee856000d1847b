"""Quantities as people type them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdgluon.errors import UsageError
from hvdgluon.units import (
    format_bandwidth,
    parse_bandwidth,
    parse_count,
    parse_loss,
    parse_price,
    parse_rate,
    parse_seconds,
)


@pytest.mark.parametrize(
    ("text", "bits"),
    [
        ("100Mbit", 1e8),
        ("100mbit", 1e8),
        ("10 Gbps", 1e10),
        ("10gbps", 1e10),
        ("10Gb", 1e10),
        ("10Gb/s", 1e10),
        (" 10Gbit/s\n", 1e10),
        ("10GbE", 1e10),
        ("10 Gigabits per second", 1e10),
        ("10,000 Mbit / s", 1e10),
        ("1.25 gigabytes/second", 1e10),
        ("1.25GB/s", 1e10),
        ("1.25 GBps", 1e10),
        (".5 Mbytes/sec", 4e6),
        ("1MiB/s", 8 * 2**20),
        ("2.5e8 bps", 2.5e8),
    ],
)
def test_spellings(text, bits):
    assert parse_bandwidth(text) == bits


@pytest.mark.parametrize("text", ["10", "10G", "10gb", "10GB", "10gb/s", "10GBPS", "10 giga"])
def test_an_ambiguous_bandwidth_shows_both_readings(text):
    with pytest.raises(UsageError, match=r"ambiguous.* 10Gbit .* 10GB/s "):
        parse_bandwidth(text)


@pytest.mark.parametrize("text", ["", "fast", "-1Mbit", "0Mbit", "1e999bit", "1,5Gbit", "5ms", 10])
def test_other_mistakes_show_examples(text):
    with pytest.raises(UsageError, match="100Mbit"):
        parse_bandwidth(text)


def test_formatting_picks_the_prefix():
    rates = [9600, 1e8, 999_999_999, 2.5e9]
    assert list(map(format_bandwidth, rates)) == ["9.6kbit", "100Mbit", "1Gbit", "2.5Gbit"]


@given(st.floats(1e-3, 1e18))
def test_what_is_formatted_reads_back(bits):
    text = format_bandwidth(bits)
    assert parse_bandwidth(text) == pytest.approx(bits, rel=1e-5)
    assert parse_bandwidth(text.replace("bit", "B/s")) == 8 * parse_bandwidth(text)


@given(st.text() | st.from_regex(r"[0-9.e]{1,5} ?[kKmMgG]?[iI]?[bB]?(it|ps|/s)?", fullmatch=True))
def test_any_text_is_read_or_refused(text):
    try:
        bits = parse_bandwidth(text)
    except UsageError as error:
        assert repr(text) in str(error)
    else:
        assert 0 < bits < float("inf")


@pytest.mark.parametrize(
    ("parse", "value", "spellings"),
    [
        (parse_count, 250_000_000, "250M|250m|2.5e8|2.5E+8|.25B|250 million|250,000,000|250_000k"),
        (parse_count, 1_100_000, "1.1M| 1100000\n"),
        (parse_seconds, 0.05, "50ms|50 MS|0.05s|5e-2 seconds|50000us|50,000 µs|50 msecs"),
        (parse_rate, 500_000_000, "500M|500M/s|5e8 per second"),
        (parse_seconds, 90, "1.5min|90 sec"),
        (parse_price, 3.06, "3.06|$3.06|3.06/h|€ 3.06 per hour|3.06 $/hr"),
    ],
)
def test_other_quantities(parse, value, spellings):
    for text in spellings.split("|"):
        assert parse(text) == pytest.approx(value), text


@pytest.mark.parametrize(
    ("parse", "text", "readings"),
    [
        (parse_seconds, "10", "10s .* 10ms"),
        (parse_seconds, "5m", "5min .* 5ms"),
        (parse_count, "100MB", "100M .* 25000000 "),
    ],
)
def test_other_ambiguous_quantities_show_both_readings(parse, text, readings):
    with pytest.raises(UsageError, match=f"ambiguous.* {readings}"):
        parse(text)


@pytest.mark.parametrize("parse", [parse_count, parse_seconds, parse_price])
@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1,5M", "1,5s", "3,06", "1e999", "3/day"])
def test_what_is_no_quantity_is_refused(parse, text):
    with pytest.raises(UsageError):
        parse(text)


@given(st.text() | st.from_regex(r"[0-9.,e]{1,7} ?(k|M|B|MB|ms|s|/h)?", fullmatch=True))
def test_any_text_is_a_finite_quantity_or_refused(text):
    for parse in (parse_count, parse_seconds, parse_price):
        try:
            value = parse(text)
        except UsageError as error:
            assert repr(text) in str(error)
        else:
            assert 0 <= value < float("inf")


@pytest.mark.parametrize(("text", "share"), [("0.1%", 0.001), (" 2 % ", 0.02), ("0", 0)])
def test_a_loss_is_a_percentage(text, share):
    assert parse_loss(text) == share


@pytest.mark.parametrize(("text", "cure"), [("0.1", "Write 0.1%, or 10"), ("some", "such as 0.1%")])
def test_a_loss_without_its_sign_is_refused(text, cure):
    with pytest.raises(UsageError, match=cure):
        parse_loss(text)
