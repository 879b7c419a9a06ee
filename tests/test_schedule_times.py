"""The arithmetic of slots, and the keys that describe them."""

import random
from datetime import datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
import yaml
from support import outside_folder

from treadle.spec.limits import Limits
from treadle.spec.problems import Report, SpecError
from treadle.spec.timetable import slots_from, timetable
from treadle.spec.workflow import read_workflow
from treadle.spec.yaml_file import parse_yaml

BERLIN = "Europe/Berlin"
CHANGES = [  # the day before a zone's clock jumps
    (BERLIN, "2024-03-30"),
    (BERLIN, "2024-10-26"),
    ("America/Sao_Paulo", "2018-11-03"),  # midnight is skipped
    ("America/Sao_Paulo", "2018-02-17"),
    ("America/Havana", "2024-11-02"),  # midnight comes twice
    ("Australia/Lord_Howe", "2024-04-06"),  # by half an hour
    ("Australia/Lord_Howe", "2024-10-05"),
    ("Antarctica/Troll", "2024-10-26"),  # by two hours
    ("Pacific/Apia", "2011-12-29"),  # by a day
]


def following(cron, zone, start, count):
    table = timetable(cron, zone)
    first = table.after(datetime.fromisoformat(start).timestamp())
    slots = islice(slots_from(table, first), count)
    return [f"{datetime.fromtimestamp(s, ZoneInfo(zone)):%m-%d %H:%M%z}"[:-2] for s in slots]


@pytest.mark.parametrize(
    ("cron", "zone", "start", "expected"),
    [
        ("0 21 * * *", "America/Sao_Paulo", "2024-05-01T17:12-03", "05-01 21:00-03"),
        ("0 0 1 * *", BERLIN, "2024-03-01T00:00+01", "04-01 00:00+02, 05-01 00:00+02"),
        ("30 2 * * *", BERLIN, "2024-03-30T12:00+01", "03-31 03:00+02, 04-01 02:30+02"),
        ("30 2 * * *", BERLIN, "2024-10-26T12:00+02", "10-27 02:30+02, 10-28 02:30+01"),
        ("30 2 * * *", BERLIN, "2024-10-27T02:10+01", "10-28 02:30+01"),
        ("*/20 2,3 * * *", BERLIN, "2024-03-31T00:00+01", "03-31 03:00+02, 03-31 03:20+02"),
        ("@hourly", BERLIN, "2024-10-27T01:30+02", "10-27 02:00+02, 10-27 02:00+01"),
        ("30 * * * *", BERLIN, "2024-03-31T01:00+01", "03-31 01:30+01, 03-31 03:30+02"),
        ("@every 1h30m", BERLIN, "2024-03-31T01:00+01", "03-31 03:30+02, 03-31 05:00+02"),
        ("@WEEKLY", "UTC", "2024-01-01T00:00Z", "01-07 00:00+00"),
        ("0 9 13 * fri", "UTC", "2024-02-08T00:00Z", "02-09 09:00+00, 02-13 09:00+00"),
        ("0 9 L * ?", "UTC", "2024-02-01T00:00Z", "02-29 09:00+00"),
        ("0 9 * * fri#2", "UTC", "2024-02-01T00:00Z", "02-09 09:00+00"),
    ],
)
def test_slots(cron, zone, start, expected):
    assert following(cron, zone, start, expected.count(",") + 1) == expected.split(", ")


def by_watching_the_clock(minutes, hours, zone, start, end):
    """Minute by minute. A time of day is due once the clock has first reached or passed it."""
    slots, reached = [], datetime.fromtimestamp(start, zone).replace(tzinfo=None)
    for instant in range(start + 60, end, 60):
        wall = datetime.fromtimestamp(instant, zone).replace(tzinfo=None)
        passed = [wall] if len(hours) == 24 else []
        while len(hours) < 24 and reached < wall:
            passed.append(reached := reached + timedelta(minutes=1))
        if any(each.minute in minutes and each.hour in hours for each in passed):
            slots.append(instant)
    return slots


@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_slots_are_those_of_someone_who_watches_the_clock(zone, day):
    dice, start = random.Random(zone + day), datetime.fromisoformat(day)
    start = int(start.replace(tzinfo=ZoneInfo(zone)).timestamp())
    for count in (24, 1, 3):
        minutes = dice.sample(range(0, 60, 5), dice.randint(1, 3))
        hours = range(24) if count == 24 else dice.sample([23, 0, 1, 2, 3], count)
        table = timetable(f"{','.join(map(str, minutes))} {','.join(map(str, hours))} * * *", zone)
        slots = by_watching_the_clock(minutes, hours, ZoneInfo(zone), start, start + 50 * 3600)

        assert list(islice(slots_from(table, table.after(start)), len(slots))) == slots
        for _ in range(8):
            now = max(dice.choice(slots) + dice.uniform(-3600, 3600), slots[0])
            if now < slots[-1]:
                assert table.after(now) == min(slot for slot in slots if slot > now)
                assert table.latest(slots[0], now) == max(slot for slot in slots if slot <= now)


def test_the_latest_slot_is_found_after_years_and_an_interval_keeps_its_beat():
    assert timetable("* * * * *").latest(60, 1_700_000_010.5) == 1_699_999_980
    assert timetable("@every 7s").latest(100, 120.9) == 114
    assert timetable("@every 7s").after(100.2) == 108
    assert timetable("0 23,1 * * *").shortest_gap() == 7200
    assert timetable("0 0 * 2 mon#5").shortest_gap() > 365 * 86_400  # once in 28 years


def read(text):
    (tree,) = parse_yaml("w.yaml", text, Limits(), report := Report())
    return read_workflow(tree["spec"], tree["schedule"], report).schedule


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("cron", "* * * * * *", "five fields"),
        ("cron", "61 * * * *", "bad minute"),
        ("cron", "0 0 30 2 *", "bad day-of-month"),
        ("cron", "0 0 */30 2 mon#2", "never comes"),
        ("cron", "@reboot", "@daily"),
        ("cron", "@every 500ms", "whole seconds"),
        ("cron", "@every 0s", "whole seconds"),
        ("cron", "@every -5m", "whole seconds"),
        ("timezone", "Europe/Berln", '"Europe/Berlin"'),
        ("timezone", "Europe", "IANA"),
        ("timezone", "../UTC", "IANA"),
        ("catch_up_seconds", 600, "missed: latest"),
        ("missed", "all", "latest"),
        ("user", "a\tb", "printable"),
        ("wake_on", [""], "topics"),
    ],
)
def test_a_bad_key_is_an_error_at_its_line(key, value, phrase):
    flow = "spec: {type: pipeline, initial_prompt: go, stages: [{agent_id: a}]}\n"
    keys = {"enabled": True, key: value} | ({} if key == "cron" else {"cron": "@daily"})
    with pytest.raises(SpecError) as caught:
        read(flow + yaml.safe_dump({"schedule": keys}, sort_keys=False))
    assert str(caught.value).startswith(f'w.yaml:4: "{key}"') and phrase in str(caught.value)


def test_looms_scheduled_samples_load():
    texts = [
        path.read_text() for path in outside_folder("loom", "samples", "workflows").glob("*.yaml")
    ]
    crons = {read(text).cron for text in texts if "\nschedule:" in text}
    assert {"*/30 * * * *", "0 0 * * 0", "*/5 * * * *"} <= crons
