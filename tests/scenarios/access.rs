//! What works for kubectl and the AWS CLI works here.

use crate::{
    prelude::*,
    support::{
        aws::{Moto, SqsQueue},
        process::{Process, free_port, isolate, output_of, tool},
        rabbitmq::{Rabbit, queue_name},
        reaper::Ran,
    },
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

/// RFC 1928, with no authentication. It takes every connection to `target` on loopback, whatever was asked for.
async fn socks5_proxy(target: u16) -> u16 {
    let port = free_port();
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    let relay = async move |mut client: TcpStream| {
        let mut buffer = [0; 512];
        for answer in [&[5, 0][..], &[5, 0, 0, 1, 127, 0, 0, 1, 0, 0]] {
            assert!(client.read(&mut buffer).await? > 0 && buffer[0] == 5);
            client.write_all(answer).await?;
        }
        tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(("127.0.0.1", target)).await?).await
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(async move { relay(client).await });
        }
    });
    port
}

#[tokio::test]
async fn a_kubeconfig_with_a_socks5_proxy() {
    let mut world = World::start().await;
    let mut config: Value = serde_json::from_str(&kubeconfig("https://127.0.0.1:1", ADMIN_TOKEN)).unwrap();
    config["clusters"][0]["cluster"]["proxy-url"] =
        format!("socks5://127.0.0.1:{}", socks5_proxy(world.cluster.port()).await).into();
    world.env.insert("KUBECONFIG", world.scratch.write("socks", config.to_string()));
    world.cli("status").await.expect(0, &["No claim is terminating"]);
}

#[tokio::test]
async fn the_probes_answer_on_ipv4_and_ipv6_by_default() {
    let world = World::start().await;
    let mut command = world.command("run");
    let reaper = Process::start(isolate(&mut command), &world.scratch.path("isolated.log"));
    // Its network is its own, so its sockets are read from outside. IPv6's wildcard takes IPv4 too.
    let listens = async || {
        let sockets = std::fs::read_to_string(format!("/proc/{}/net/tcp6", reaper.id())).unwrap();
        sockets.contains(&format!("{}:{:04X}", "0".repeat(32), 8080))
    };
    until("it listens on [::]:8080", listens).await;
    for host in ["127.0.0.1", "::1"] {
        let mut probe = std::process::Command::new("nsenter");
        let script = format!("exec 3<>/dev/tcp/{host}/8080; printf 'GET /healthz HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3");
        probe.args(["--target", &reaper.id().to_string(), "--net"]);
        // SAFETY: geteuid takes nothing and cannot fail.
        probe.args(
            (unsafe { libc::geteuid() } != 0).then_some(["--user", "--preserve-credentials"]).into_iter().flatten(),
        );
        probe.args(["bash", "-c", &script]);
        assert!(output_of(probe).await.contains("200 OK"), "{host}");
    }
}

#[tokio::test]
async fn a_profile_made_by_aws_login() {
    const SESSION: &str = "arn:aws:iam::123456789012:user/operator";
    let world = World::start().await;
    let mut digest = tool("kubernetes", "openssl");
    digest.args(["sha256", "-r", &world.scratch.write("session", SESSION)]);
    let access = json!({"accessKeyId": "test", "secretAccessKey": "test", "sessionToken": "test", "accountId": "123456789012", "expiresAt": ago(-3600)});
    let token = json!({"accessToken": access, "tokenType": "aws_sigv4", "refreshToken": "a", "idToken": "a", "clientId": "a", "dpopKey": "a"});
    world.scratch.write(&format!("{}.json", &output_of(digest).await[..64]), token.to_string());
    let mut command = world.command("sweep --account-id 123456789012");
    command.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY").envs([
        ("AWS_CONFIG_FILE", world.scratch.write("config", format!("[default]\nlogin_session = {SESSION}\n"))),
        ("AWS_LOGIN_CACHE_DIRECTORY", world.scratch.path("")),
    ]);
    Ran::of(command).await.expect(0, &["No orphans"]);
}

#[tokio::test]
async fn a_queue_and_its_redrive_target_are_reached_at_the_host_of_its_url() {
    let (world, moto) = (World::start().await, Moto::shared().await);
    let (queue, dead) = SqsQueue::with_redrive(&moto.url, 10).await;
    dead.send("oops").await;
    let mut command = world.command(&format!("dlq list --queue {}/123456789012/{}", moto.url, queue.name));
    command.env_remove("AWS_ENDPOINT_URL").env("AWS_USE_FIPS_ENDPOINT", "true");
    // A client that ignored the host would ask AWS, which this keeps on loopback.
    command.env("HTTPS_PROXY", "http://127.0.0.1:1");
    assert!(Ran::of(command).await.expect(0, &[]).stdout.contains("oops"));
}

#[tokio::test]
async fn dead_letters_survive_being_listed_on_rabbitmq_3() {
    let (mut world, rabbit, name) = (World::start().await, Rabbit::version_3().await, queue_name());
    world.env.insert("REAPER_QUEUE", rabbit.url(&name));
    let (claim, mut reaper) = (world.claim("a", plain()).await, world.run("--mode own").await);
    for index in 0..5 {
        rabbit.publish(&name, format!("bad {index}").as_bytes()).await;
    }
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;
    reaper.until_metric(r#"messages_total outcome="dead_lettered""#, 5).await;
    assert_eq!(reaper.stop().await, 0);

    // More often than any delivery limit of ours or RabbitMQ's.
    for (flags, count) in [("", 5), ("--limit 2", 2), ("", 5)].into_iter().cycle().take(36) {
        assert_eq!(
            world.cli(&format!("dlq list -o json {flags}")).await.expect(0, &[]).json().as_array().unwrap().len(),
            count
        );
    }
    world.cli("dlq replay --limit 2").await.expect(0, &["Moved 2 messages"]);
    assert_eq!(rabbit.take(&format!("{name}.dead")).await.len(), 3);
}

#[tokio::test]
async fn a_kubeconfig_list_skips_a_file_that_is_absent() {
    let mut world = World::start().await;
    world.env.insert("KUBECONFIG", format!("/absent:{}", world.env["KUBECONFIG"]));
    world.cli("check").await.expect(0, &["Of 0 Karpenter Nodes"]);
    world.cli("check --kubeconfig /absent").await.expect(2, &["/absent"]);
    world.env.insert("KUBECONFIG", "/absent:/missing".into());
    world.cli("check").await.expect(2, &["there is none at /absent or /missing"]);
}

#[tokio::test]
async fn a_login_that_hangs_or_fails_is_named_and_ended_and_its_secrets_are_not_shown() {
    let mut world = World::start().await;
    let mut log_in_by = async |script: &str| {
        let mut config: Value = serde_json::from_str(&kubeconfig(&world.cluster.url(), "")).unwrap();
        let exec =
            json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh", "args": ["-c", script]});
        config["users"][0]["user"] = json!({"exec": exec});
        world.env.insert("KUBECONFIG", world.scratch.write("login", config.to_string()));
        world.cli("check").await
    };
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": ADMIN_TOKEN}});
    log_in_by(&format!("echo '{credential}'")).await.expect(0, &["Of 0 Karpenter Nodes"]);
    // The command would not be seen to end while the plugin's child kept its stderr open.
    let hung =
        log_in_by("/bin/sleep 600; echo hunter2").await.expect(2, &["`/bin/sh` failed: it did not finish in 20 s"]);
    let failed = log_in_by("echo hunter2; exit 3").await.expect(2, &["`/bin/sh` failed: exit status: 3"]);
    assert!(!hung.stderr.contains("hunter2") && !failed.stderr.contains("hunter2"));
}
