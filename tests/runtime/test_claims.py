"""The lock that threads take turns by."""

import multiprocessing
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from fastlin._runtime import threads
from fastlin._runtime.threads import claim, reference_counted
from fastlin._runtime.undo import Undo


@contextmanager
def asked_for(resources, log, name, **options):
    """Another thread has asked for `resources`. It holds them, once it gets them, until the end."""
    may_end, before = threading.Event(), len(threads._claims)

    def hold():
        with claim(resources, **options):
            log.append(name)
            may_end.wait(60)

    (thread := threading.Thread(target=hold, daemon=True)).start()
    while len(threads._claims) == before:
        time.sleep(0.001)
    try:
        yield
    finally:
        may_end.set()
        thread.join(60)
        assert not thread.is_alive()


def granted():
    with threads._lock:
        return [held.granted for held in threads._claims]


def test_only_overlapping_claims_wait():
    with asked_for({1, 2}, [], "a"), asked_for({3}, [], "b", shared=True):
        with claim({4}), claim({3}, shared=True):
            assert granted() == [True] * 4
    assert granted() == []


def test_a_waiting_writer_goes_before_later_readers_but_not_before_a_nested_one():
    log, first = [], claim({1}, shared=True)
    first.__enter__()
    with asked_for({1}, log, "writer"):
        (reader := asked_for({1}, log, "reader", shared=True)).__enter__()
        with claim({1}, shared=True):
            assert granted() == [True, False, False, True]
        first.__exit__(None, None, None)
    reader.__exit__(None, None, None)
    assert log == ["writer", "reader"]


def test_two_threads_that_each_want_what_the_other_holds_take_turns():
    log = []

    def other():
        with claim({2}), claim({1}):
            log.append("other")

    with claim({1}):
        (thread := threading.Thread(target=other, daemon=True)).start()
        while granted() != [True, True, False]:
            time.sleep(0.001)
        with claim({2}):
            assert granted() == [True, True, False, True]
            log.append("this")
    thread.join(60)
    assert log == ["this", "other"]


def test_an_error_gives_the_claim_up():
    with pytest.raises(KeyboardInterrupt), claim({1}):
        raise KeyboardInterrupt
    assert granted() == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parent_s_threads():
    with asked_for({1}, [], "a"):
        child = multiprocessing.get_context("fork").Process(
            target=claim({1}).__enter__, daemon=True
        )
        child.start()
        child.join(60)
    assert child.exitcode == 0


def test_a_setting_lasts_from_the_first_user_to_the_last_in_any_order():
    log = []

    @reference_counted
    def setting(undo):
        log.append("set")
        undo.append(lambda: log.append("restored"))

    first, second = Undo(), Undo()
    setting(first), setting(second), first.__exit__(None, None, None)
    assert log == ["set"]
    second.__exit__(None, None, None)
    assert log == ["set", "restored"]


def test_every_change_is_undone_in_reverse_even_if_one_fails():
    log = []
    with pytest.raises(ZeroDivisionError), Undo() as undo:
        undo += lambda: log.append("first"), lambda: 1 / 0, lambda: log.append("last")
    assert log == ["last", "first"]
