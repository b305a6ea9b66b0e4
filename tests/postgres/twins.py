"""The end-to-end tests that do not run on PostgreSQL, since their subject is the SQLite file or the
other files of a data directory. Each has twins in this folder, which test what PostgreSQL has in
its place. A name is that of a file, a test or one of its cases; test_twins.py checks them all."""

# (What they depend on, the tests under tests/e2e/, their twins under tests/postgres/.)
GROUPS = [
    (
        "the database's file and its reserve share the server's disk",
        [
            "storage/test_storage.py::test_a_full_disk_is_checked_and_backed_up_with_no_server",
            "storage/test_storage.py::test_a_run_too_large_for_the_disk_leaves_room_for_others",
            "storage/test_space.py::test_a_full_disk_can_be_started_on_read_cancelled_and_deleted_from",
            "storage/test_space.py::test_deleting_shrinks_the_database",
            "storage/test_space.py::test_deleting_from_a_disk_that_runs_have_filled_lets_work_go_on",
            "server/http/test_operations.py::test_a_store_that_cannot_commit_is_not_ready",
        ],
        [
            "test_files.py::test_a_full_database_pauses_runs_and_shows_in_the_metrics",
            "test_driver.py::test_a_full_disk_fails_the_whole_group",
            "test_leases.py::test_runs_stand_still_while_the_database_is_away",
        ],
    ),
    (
        "commits are file operations, which can fail or lose power",
        ["storage/test_faults.py"],
        [
            "test_faults.py::test_faults_under_load",
            "test_driver.py::test_a_commit_whose_reply_is_lost_is_looked_up",
            "test_files.py::test_a_crash_midway_leaves_nothing",
        ],
    ),
    (
        "a data directory's files must belong together",
        [
            "storage/test_identity.py",
            "storage/test_procedures.py",
            "storage/test_storage.py::test_a_database_that_is_not_ours_to_read_is_refused_untouched",
        ],
        [
            "test_connecting.py::test_another_programs_database_is_left_alone",
            "test_connecting.py::test_a_newer_schema_is_refused",
            "test_files.py::test_damage_is_found_and_mended",
            "test_files.py::test_check_reads_journals_seals_and_indexes",
            "test_keys.py::test_a_server_with_the_wrong_secret_or_key_is_refused",
            "test_keys.py::test_the_signing_key_is_replaced",
            "test_keys.py::test_a_lost_secret_or_lost_keys_cost_no_run",
        ],
    ),
    (
        "`reprise backup` and `reprise restore` copy a data directory",
        [
            "storage/test_backup.py::test_a_backup_under_load_restores_verifies_and_replays",
            "storage/test_backup.py::test_a_backup_overwrites_nothing_and_leaves_no_part",
            "storage/test_backup.py::test_a_missing_file_is_reported",
            "storage/test_backup.py::test_a_backup_adds_to_an_earlier_one_and_never_trades_it_for_damage",
            "storage/test_backup.py::test_a_restore_that_was_interrupted_is_not_served_and_can_be_repeated",
            "server/archive/test_one_moment.py::test_a_check_and_a_backup_see_the_moment_before[backup]",
            "server/egress/test_credentials.py::test_a_backup_has_neither_credentials_nor_their_key",
            "docs/test_snippets.py::test_a_guide[go-to-production]",
        ],
        [
            "test_files.py::test_commands_for_a_directory_name_the_way",
            "test_files.py::test_a_dump_is_restored_and_its_runs_are_marked_once",
            "test_keys.py::test_servers_that_start_at_once_agree_and_the_database_tells_nothing",
        ],
    ),
    (
        "the sweep locks a folder of files, and moves strays to its trash",
        [
            "server/archive/test_retention.py::test_only_old_blobs_that_nothing_names_are_freed",
            "server/archive/test_retention.py::test_strays_wait_in_the_trash_and_come_back_with_their_database",
        ],
        [
            "test_files.py::test_only_old_blobs_that_nothing_names_are_freed",
            "test_files.py::test_the_sweep_waits_for_the_slowest_server",
        ],
    ),
    (
        "an earlier release's file is opened in place",
        [
            "storage/test_released_data.py",
            "api/test_large_runs.py::test_version_1_is_indexed_though_a_journal_is_damaged",
            "server/notify/test_webhooks.py::test_messages_that_version_1_stored_are_delivered_apart",
        ],
        [
            "test_migrate.py::test_a_released_directory_verifies_wakes_and_replays",
            "test_migrate.py::test_released_forks_and_doubts_keep_their_writes",
            "test_migrate.py::test_damage_is_reported_and_kept",
        ],
    ),
    (
        "a command opens the data directory with a temporary server",
        [
            "cli/test_cli.py::test_default_settings_need_no_variable",
            "cli/test_cli.py::test_a_temporary_server_serves_a_whole_story",
            "cli/test_cli.py::test_model_names_a_configured_model_first",
            "cli/test_cli.py::test_commands_share_or_await_a_temporary_server",
            "cli/test_cli.py::test_a_temporary_server_ends_with_a_killed_command",
            "cli/test_cli.py::test_a_server_that_cannot_start_says_why",
            "server/http/test_operations.py::test_a_command_that_only_reads_takes_up_no_run",
            "server/http/test_tls.py::test_a_temporary_server_is_reached_though_its_configuration_has_tls",
            "server/machine/waits/test_sleeping.py::test_the_manuals_example_runs",
        ],
        ["test_connecting.py::test_a_commands_own_server_does_not_join"],
    ),
    (
        "a first start makes reprise.db and admin.key",
        [
            "server/test_config.py::test_default_data_directory",
            "server/test_config.py::test_the_first_start_makes_a_key",
            "server/test_config.py::test_a_blank_key_is_refused",
            "cli/test_cli.py::test_keys_and_addresses",
            "docs/test_snippets.py::test_the_readme",
        ],
        [
            "test_starting.py::test_a_start_needs_a_key_and_keeps_nothing_in_its_directory",
        ],
    ),
    (
        "one server makes every change, and so can keep ended runs in memory",
        ["api/test_run_cache.py::test_other_runs_do_not_empty_the_cache"],
        ["test_forwarding.py::test_a_run_that_changed_while_its_project_was_away_is_read_again"],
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
