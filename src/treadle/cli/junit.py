"""The outcomes of checks as JUnit XML, which CI servers show."""

import re
from collections.abc import Sequence
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from treadle.checking import Outcome

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit(outcomes: Sequence[Outcome]) -> bytes:
    root = Element("testsuites", _sums(outcomes), name="treadle check")
    for agent, group in groupby(outcomes, lambda each: each.agent):
        own = list(group)
        suite = SubElement(root, "testsuite", _sums(own), name=agent)
        for each in own:
            case = SubElement(
                suite, "testcase", classname=agent, name=each.name, time=_time([each])
            )
            case.attrib |= {"file": each.place.file, "line": str(each.place.line)}
            if each.result is None:
                SubElement(case, "error", message=each.error).text = each.error
            elif not each.result.passed:
                why = "; ".join(each.result.failures)
                runs = f"{each.result.passed_runs} of {each.result.runs} runs passed."
                told = f"{why}\n{runs}\nThe answer was:\n{each.result.answer}"
                SubElement(case, "failure", message=why).text = told
    indent(root)
    text = _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()


def _sums(outcomes: Sequence[Outcome]) -> dict[str, str]:
    return {
        "tests": str(len(outcomes)),
        "failures": str(sum(not each.result.passed for each in outcomes if each.result)),
        "errors": str(sum(each.result is None for each in outcomes)),
        "time": _time(outcomes),
    }


def _time(outcomes: Sequence[Outcome]) -> str:
    return f"{sum(each.result.seconds for each in outcomes if each.result):.3f}"
