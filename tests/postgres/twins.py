"""The end-to-end tests that do not run on PostgreSQL, since their subject is the SQLite file or the
other files of a data directory. Each has twins in this folder, which test what PostgreSQL has in
its place. A name is that of a file, a test or one of its cases; test_twins.py checks them all."""

# (Why, the tests under tests/e2e/, their twins under tests/postgres/.)
GROUPS = [
    (
        "the data directory's disk holds the database",
        [
            "storage/test_storage.py::test_a_full_disk_is_checked_and_backed_up_with_no_server",
            "storage/test_storage.py::test_a_run_too_large_for_the_disk_leaves_room_for_others",
            "storage/test_space.py::test_a_full_disk_can_be_started_on_read_cancelled_and_deleted_from",
            "storage/test_space.py::test_deleting_shrinks_the_database",
            "storage/test_space.py::test_deleting_from_a_disk_that_runs_have_filled_lets_work_go_on",
            "server/http/test_operations.py::test_a_store_that_cannot_commit_is_not_ready",
        ],
        [],
    ),
    (
        "rest",
        [
            "storage/test_faults.py",
            "storage/test_identity.py",
            "storage/test_procedures.py",
            "storage/test_released_data.py",
            "storage/test_backup.py::test_a_backup_under_load_restores_verifies_and_replays",
            "storage/test_backup.py::test_a_backup_overwrites_nothing_and_leaves_no_part",
            "storage/test_backup.py::test_a_missing_file_is_reported",
            "storage/test_backup.py::test_a_backup_adds_to_an_earlier_one_and_never_trades_it_for_damage",
            "storage/test_backup.py::test_a_restore_that_was_interrupted_is_not_served_and_can_be_repeated",
            "storage/test_storage.py::test_a_database_that_is_not_ours_to_read_is_refused_untouched",
            "server/archive/test_retention.py::test_only_old_blobs_that_nothing_names_are_freed",
            "server/archive/test_retention.py::test_strays_wait_in_the_trash_and_come_back_with_their_database",
            "server/archive/test_one_moment.py::test_a_check_and_a_backup_see_the_moment_before[backup]",
            "server/egress/test_credentials.py::test_a_backup_has_neither_credentials_nor_their_key",
            "server/notify/test_webhooks.py::test_messages_that_version_1_stored_are_delivered_apart",
            "api/test_large_runs.py::test_version_1_is_indexed_though_a_journal_is_damaged",
        ],
        [],
    ),
]


def covers(name, test):
    return test == name or test.startswith((f"{name}::", f"{name}["))


def reason_to_skip(test):
    """Takes pytest's id of a test."""
    for why, names, _ in GROUPS:
        if any(covers(f"tests/e2e/{name}", test) for name in names):
            return f"on SQLite alone, where {why}; see tests/postgres/twins.py"
    return None
