"""Event streams and search queries, which others write. FUZZ=50 tries 50 times as many."""

import os
import re
import struct
import zlib
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from wire_support import EVENTS, Vendor, stream_of

from treadle.core.errors import ProviderError
from treadle.providers.wires.framing import EventReader, LineReader
from treadle.store.passages import match_terms, passages
from treadle.store.postgres.words import scored, words_of
from treadle.store.word_index import TOKENIZER, in_memory

few = settings(max_examples=25 * int(os.environ.get("FUZZ", 1)))
CUTS = st.lists(st.integers(0, 3000), max_size=8)
BYTES = st.sampled_from(
    [b"\r", b"\n", b"\r\n", b"data:", b"data: a", b" ", b":", b"{", b"}", b"\xef\xbb\xbf", b"\xff"]
)


def cut(data, cuts):
    """Some pieces may be empty."""
    places = sorted(each % (len(data) + 1) for each in cuts)
    return [data[start:end] for start, end in pairwise([0, *places, len(data)])]


@pytest.mark.parametrize("framing", [EventReader, LineReader])
@few
@given(st.lists(BYTES, max_size=20).map(b"".join), CUTS)
@example(b"\n{\n}", [])
@example(b"data: a\r\ndata: a", [8, 8])
def test_events_are_the_same_wherever_bytes_are_cut(framing, data, cuts):
    def events(pieces):
        reader = framing()
        found = [event for piece in pieces for event in reader.feed(piece)] + reader.finish()
        return [each.strip() for each in found if each.strip()]

    assert events(cut(data, cuts)) == events([data]) == events(cut(data, range(len(data))))


def outcome(name, pieces):
    vendor = Vendor(name)
    reader = vendor.account.wire.reader(vendor.provider.endpoint, vendor.request())
    try:
        shown = "".join(map(reader.feed, pieces))
        reply = reader.finish()
    except ProviderError:
        return None
    assert reply.text.startswith(shown)
    return reply


@few
@given(st.sampled_from(list(EVENTS)), st.lists(st.tuples(st.integers(0), BYTES), max_size=2), CUTS)
def test_a_damaged_reply_has_one_outcome_wherever_it_is_cut(name, damage, cuts):
    body = stream_of(name)
    for at, more in damage:
        at = body.find(b"\n", at % len(body)) + 1
        body = body[:at] + more + body[at:]
    assert outcome(name, cut(body, cuts)) == outcome(name, [body])


@few
@given(st.binary(max_size=30), st.sampled_from([b"", b"[]", b"{}", b"\xff", b"[" * 5000]), CUTS)
def test_a_frame_with_right_checksums_and_any_content_is_no_reply(headers, payload, cuts):
    for start in (b"", b"\x0f:exception-type\x07\x00\x01x"):
        prelude = struct.pack(">II", len(start + headers + payload) + 16, len(start + headers))
        data = prelude + struct.pack(">I", zlib.crc32(prelude)) + start + headers + payload
        assert outcome("bedrock", cut(data + struct.pack(">I", zlib.crc32(data)), cuts)) is None


QUERIES = st.lists(
    st.characters(codec="utf-8")
    | st.sampled_from(
        [*"\"'*^:()-+{}\\&|!<>\0 ²İßﬁ茶\u0301\u200b", "NEAR", " OR ", "\\ud83d", '{"']
    )
).map("".join)
PHRASE = r"'[^'\\\0]{1,200}'( <-> '[^'\\\0]{1,200}')*"


@few
@given(QUERIES)
def test_no_query_is_syntax_to_either_database(query):
    terms, texts = match_terms(f"needle {query}"), list(passages(f"needle {query}"))
    db = in_memory(f"CREATE VIRTUAL TABLE texts USING fts5(text, {TOKENIZER})")
    db.executemany("INSERT INTO texts VALUES (?)", zip(texts))
    assert db.execute("SELECT 1 FROM texts(?)", (" OR ".join(terms),)).fetchall()
    assert len(db.execute("SELECT 1 FROM texts(?)", (" AND ".join(terms),)).fetchall()) <= 1
    db.close()

    tsquery = scored(terms, "", ())[1][-1]
    assert re.fullmatch(rf"{PHRASE}( \| {PHRASE})*", tsquery)
    assert re.fullmatch(r"('[^'\\\0]{1,200}':[\d,]+ ?)+", words_of(texts[0]).vector)
