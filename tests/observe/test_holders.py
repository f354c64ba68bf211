"""Naming the variable or attribute that keeps a leaked tensor alive."""

import collections

from oomcast.agent.observe.holders import Holder, holder_of


class Thing:
    pass


class Logger:
    shared = []  # noqa: RUF012


def test_an_attribute_is_named_through_the_containers_between():
    logger = Logger()
    logger.records = [{"logits": Thing()}]

    holder = holder_of([logger.records[0]["logits"]])

    assert holder == Holder("Logger.records (list)")


def test_a_list_on_a_class_is_named():
    Logger.shared.append(Thing())

    holder = holder_of(Logger.shared[-1:])

    assert holder == Holder("Logger.shared (list)")


def test_a_local_deque_is_known_to_be_bounded():
    recent = collections.deque([Thing()], maxlen=5)

    holder = holder_of([recent[0]])

    assert holder == Holder("recent (deque)", 5)


def test_nothing_has_no_holder():
    assert holder_of([]) is None
