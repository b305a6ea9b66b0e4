"""Prints how many tests of a JUnit report passed, and how many failed."""

import sys
from xml.etree import ElementTree


def main(report: str) -> None:
    cases = [{child.tag for child in case} for case in ElementTree.parse(report).iter("testcase")]
    passed = sum(not tags & {"failure", "error", "skipped"} for tags in cases)
    failed = sum(bool(tags & {"failure", "error"}) for tags in cases)
    print(passed, failed)


if __name__ == "__main__":
    main(sys.argv[1])
