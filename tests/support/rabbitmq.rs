//! A real RabbitMQ, with a plain and a TLS listener.

use super::process::{Process, Scratch, free_port, output_of, tool};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, options::QueueDeclareOptions};
use tokio::sync::OnceCell;

pub struct Rabbit {
    /// The group of `install.sh` that it comes from.
    group: &'static str,
    pub port: u16,
    pub tls_port: u16,
    other_ports: [u16; 2],
    broker: Option<Process>,
    _epmd: Process,
    scratch: Scratch,
}

pub const PASSWORD: &str = "s3cret-word";

impl Rabbit {
    pub async fn start() -> Self {
        Self::of("rabbitmq").await
    }

    /// RabbitMQ 3.13, which Amazon MQ offers.
    pub async fn version_3() -> Self {
        Self::of("rabbitmq3").await
    }

    async fn of(group: &'static str) -> Self {
        let (scratch, [port, tls_port, epmd, distribution]) = (Scratch::new(), [(); 4].map(|()| free_port()));
        let certify = async |name: &str, extra: &[&str]| {
            let mut openssl = tool("kubernetes", "openssl");
            openssl.args([
                "req",
                "-x509",
                "-newkey",
                "rsa:2048",
                "-nodes",
                "-days",
                "2",
                "-subj",
                &format!("/CN={name}"),
            ]);
            openssl
                .args(["-keyout", &scratch.path(&format!("{name}.key")), "-out", &scratch.path(&format!("{name}.pem"))])
                .args(extra);
            output_of(openssl).await
        };
        certify("ca", &[]).await;
        let (ca, ca_key) = (scratch.path("ca.pem"), scratch.path("ca.key"));
        certify(
            "broker",
            &[
                "-CA",
                &ca,
                "-CAkey",
                &ca_key,
                "-addext",
                "subjectAltName=IP:127.0.0.1",
                "-addext",
                "basicConstraints=CA:FALSE",
            ],
        )
        .await;
        let (certificate, key) = (scratch.path("broker.pem"), scratch.path("broker.key"));
        let config = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\nlisteners.ssl.1 = 127.0.0.1:{tls_port}\nssl_options.certfile = {certificate}\n\
             ssl_options.keyfile = {key}\nssl_options.verify = verify_none\ndistribution.listener.interface = 127.0.0.1\n\
             default_user = reaper\ndefault_pass = {PASSWORD}\n"
        );
        scratch.write("rabbitmq.conf", config);
        scratch.write("plugins", "[].");
        // Left to itself, the broker would start an epmd that outlives it.
        let mut mapper = tool(group, "epmd");
        let mapper = Process::start(
            mapper.args(["-address", "127.0.0.1", "-port", &epmd.to_string()]),
            &scratch.path("epmd.log"),
        );
        let mut rabbit =
            Self { group, port, tls_port, other_ports: [epmd, distribution], broker: None, _epmd: mapper, scratch };
        rabbit.restart().await;
        rabbit
    }

    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Rabbit> = OnceCell::const_new();
        SHARED.get_or_init(Self::start).await
    }

    pub fn kill(&mut self) {
        self.broker = None;
    }

    pub async fn restart(&mut self) {
        let (scratch, [epmd, distribution]) = (&self.scratch, self.other_ports.map(|port| port.to_string()));
        let mut command = tool(self.group, "rabbitmq-server");
        command.envs([
            ("HOME", scratch.path("")),
            ("RABBITMQ_NODENAME", format!("test{}@localhost", self.port)),
            ("RABBITMQ_CONFIG_FILE", scratch.path("rabbitmq.conf")),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", scratch.path("plugins")),
            ("RABBITMQ_MNESIA_BASE", scratch.path("data")),
            ("RABBITMQ_LOG_BASE", scratch.path("logs")),
            ("RABBITMQ_DIST_PORT", distribution),
            ("ERL_EPMD_PORT", epmd),
            ("ERL_EPMD_ADDRESS", "127.0.0.1".into()),
        ]);
        let mut broker = Process::start(&mut command, &scratch.path("broker.log"));
        broker.until_ready(async || self.connect().await.is_ok()).await;
        self.broker = Some(broker);
    }

    pub fn authority(&self) -> String {
        self.scratch.path("ca.pem")
    }

    pub fn url(&self, queue: &str) -> String {
        format!("amqp://reaper:{PASSWORD}@127.0.0.1:{}?queue={queue}", self.port)
    }

    pub async fn connect(&self) -> lapin::Result<Connection> {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        Connection::connect(&self.url(""), ConnectionProperties::default()).await
    }

    pub async fn channel(&self) -> Channel {
        let channel = self.connect().await.unwrap().create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        channel
    }

    pub async fn publish(&self, queue: &str, body: &[u8]) {
        let channel = self.channel().await;
        channel
            .basic_publish("".into(), queue.into(), Default::default(), body, BasicProperties::default())
            .await
            .unwrap()
            .await
            .unwrap();
    }

    /// Receives and acknowledges what is there.
    pub async fn take(&self, queue: &str) -> Vec<Vec<u8>> {
        let (channel, mut bodies) = (self.channel().await, vec![]);
        while let Some(message) = channel.basic_get(queue.into(), Default::default()).await.unwrap() {
            message.acker.ack(Default::default()).await.unwrap();
            bodies.push(message.delivery.data);
        }
        bodies
    }

    pub async fn ready(&self, queue: &str) -> u32 {
        let passive = QueueDeclareOptions::default().passive();
        self.channel().await.queue_declare(queue.into(), passive, Default::default()).await.unwrap().message_count()
    }
}

pub fn queue_name() -> String {
    format!("q{:016x}", fastrand::u64(..))
}
