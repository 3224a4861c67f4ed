//! Flags, variables and the file.

use crate::{
    prelude::*,
    support::{
        process::Scratch,
        reaper::{Ran, binary},
        repository,
    },
};

async fn with_file(text: &str, line: &str, env: &[(&str, &str)]) -> Ran {
    let (scratch, mut command) = (Scratch::new(), binary());
    command
        .args(line.split_whitespace())
        .args(["--config", &scratch.write("reaper.toml", text)])
        .envs(env.iter().copied());
    Ran::of(command).await
}

#[tokio::test]
async fn a_bad_key_or_value_exits_2_and_is_named() {
    for (file, named) in [
        ("clustername = \"a\"", "unknown key \"clustername\""),
        ("takeover_after = 60", "takeover_after in the config file: \"60\" is not a duration with a unit"),
        ("mode = \"auto\"", "\"auto\" is not own, assist or observe"),
        ("concurrency = 0", "concurrency in the config file"),
        ("cluster_name = \"prod*\"", "is not a cluster name"),
        ("\nmode = own", "line 2 (mode)"),
        ("queue = [\"a\"]", "queue takes a single value"),
        ("queue = \"a.fifo\"", "a FIFO queue cannot be the work queue, because retries need a delay"),
        ("queue = \"a\"\nevents = \"a\"", "events and queue name the same queue"),
        ("max-orphans = 1\nmax_orphans = 2", "is set twice"),
        ("[interruptions]\nspott = \"delete\"", "spott"),
        ("[interruptions.nodepools.gpu]\nmaintenance_lead = \"soon\"", "interruptions.nodepools.gpu"),
        ("", "--cluster-name is required"),
    ] {
        with_file(file, "run", &[]).await.expect(2, &[named]);
    }
}

#[tokio::test]
async fn a_flag_beats_a_variable_which_beats_the_file() {
    let (file, variable) = ("mode = \"file\"", [("REAPER_MODE", "variable")]);
    with_file(file, "run --mode flag", &variable).await.expect(2, &["--mode: \"flag\""]);
    with_file(file, "--mode flag run", &variable).await.expect(2, &["--mode: \"flag\""]);
    with_file(file, "run", &variable).await.expect(2, &["REAPER_MODE: \"variable\""]);
    with_file(file, "run", &[("REAPER_MODE", "")]).await.expect(2, &["mode in the config file: \"file\""]);
}

#[tokio::test]
async fn a_password_is_never_printed() {
    let url = "amqp://user:hunter2@host:port";
    for ran in [
        with_file(&format!("queue = \"{url}"), "run", &[]).await,
        with_file("", &format!("run --queue {url}"), &[]).await,
        with_file("", "run --help", &[("REAPER_QUEUE", url)]).await,
    ] {
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
    }
}

#[tokio::test]
async fn the_example_works_as_it_is_with_every_line_switched_on_and_as_windows_saves_it() {
    let example = std::fs::read_to_string(repository("config/reaper.example.toml")).unwrap();
    let switched_on = |text: &str| -> String {
        text.lines()
            .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line).to_owned() + "\n")
            .collect()
    };
    let (one, many) = example.split_at(example.find("# For many clusters").unwrap());
    with_file(&switched_on(many), "status", &[]).await.expect(2, &["pick one with --cluster-name: prod-eu"]);
    let all_on = switched_on(one);
    for text in [example.clone(), format!("\u{feff}{}", all_on.replace('\n', "\r\n"))] {
        // Getting as far as the kubeconfig shows that every setting was accepted.
        with_file(&text, "run --takeover-after 1h30m --orphan-min-age 90s", &[])
            .await
            .expect(2, &["cannot load the kubeconfig"]);
    }
}

#[tokio::test]
async fn a_queue_that_does_not_exist_is_a_configuration_error() {
    let mut world = World::start().await;
    world.use_sqs().await;
    world.cli("run --queue missing --listen 127.0.0.1:0").await.expect(2, &["cannot open SQS queue missing"]);
}
