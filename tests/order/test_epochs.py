from feedline_server.order import EpochSchedule, Rescheduling, Shape


def test_epochs_set_the_end():
    epoch_schedule = EpochSchedule(10, None, 3)
    assert (epoch_schedule.end, epoch_schedule.epoch_at(25)) == (30, (2, 20, 10))


def test_a_new_length_applies_to_the_running_epoch_and_moves_the_end():
    epoch_schedule = EpochSchedule(10, None, 3, [Rescheduling(12, steps_per_epoch=4)])
    assert [epoch_schedule.epoch_at(step) for step in (11, 12, 14)] == [
        (1, 10, 10),
        (1, 10, 4),
        (2, 14, 4),
    ]
    assert epoch_schedule.end == 18


def test_an_epoch_that_is_already_too_long_ends_at_the_change():
    assert EpochSchedule(10, None, None, [Rescheduling(7, None, 4)]).epoch_at(7) == (1, 7, 4)


def test_the_end_can_be_moved_until_it_has_passed():
    assert EpochSchedule(10, 20, None, [Rescheduling(20, steps=50)]).end == 50
    assert EpochSchedule(10, 20, None, [Rescheduling(21, steps=50)]).end == 20


def by_data(changes, rows=4, seq_len=None, size=400, **keys):
    shape = Shape(0, (rows,), seq_len)
    keys = {"shape": shape, "pass_size": size} | keys
    return EpochSchedule(shape.steps_for(size), None, keys.pop("epochs", 2), changes, **keys)


def test_a_new_batch_size_rescales_what_is_left_of_the_epoch_and_the_job():
    schedule = by_data([Rescheduling(50, batch_size=8)])
    assert [schedule.epoch_at(step) for step in (49, 50, 75)] == [
        (0, 0, 100),
        (0, 0, 75),
        (1, 75, 50),
    ]
    assert (schedule.end, schedule.next_change(50)) == (125, 75)


def test_shapes_within_one_epoch_add_up_to_one_pass():
    changes = [
        Rescheduling(10, seq_len=20),
        Rescheduling(15, batch_size=1),
        Rescheduling(200, batch_size=5),
    ]
    schedule = by_data(changes, seq_len=10, size=4000, epochs=3)
    assert schedule.epoch_at(15) == (0, 0, 15 + (4000 - 400 - 400) // 20)
    assert schedule.epoch_at(200) == (1, 175, 25 + (4000 - 500) // 100)
    assert schedule.end == 235 + 40


def test_a_length_that_was_given_is_not_rescaled():
    assert by_data([Rescheduling(50, batch_size=8)], pass_size=None).end == 200
    assert by_data([Rescheduling(9, steps_per_epoch=30), Rescheduling(10, batch_size=8)]).end == 60


def test_tokens_end_the_job_at_the_first_step_that_reaches_them():
    keys = {"seq_len": 10, "epochs": None, "tokens": 1001}
    assert by_data([], **keys).end == 26
    assert by_data([Rescheduling(5, batch_size=8), Rescheduling(10, seq_len=20)], **keys).end == 13
    assert by_data([Rescheduling(5, steps=7), Rescheduling(6, batch_size=8)], **keys).end == 7
