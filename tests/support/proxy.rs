//! A TCP proxy that stages outages, or adds latency.

use super::process::free_port;
use std::time::Duration;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Open,
    Refuse,
    /// Accepts, then closes at once.
    Reset,
    /// Accepts, and passes nothing on.
    Hang,
}

pub struct Proxy {
    pub port: u16,
    link: watch::Sender<Link>,
}

impl Proxy {
    /// `latency` is added to what the client sends.
    pub async fn to(target: u16, latency: Duration) -> Self {
        let (port, (link, mut state)) = (free_port(), watch::channel(Link::Open));
        let mut listener = TcpListener::bind(("127.0.0.1", port)).await.ok();
        tokio::spawn(async move {
            loop {
                let accept = async { listener.as_ref()?.accept().await.ok() };
                tokio::select! {
                    Some((client, _)) = accept => drop(tokio::spawn(relay(client, target, latency, state.clone()))),
                    changed = state.changed() => if changed.is_err() { return },
                }
                if *state.borrow() == Link::Refuse {
                    listener = None;
                } else if listener.is_none() {
                    listener = Some(TcpListener::bind(("127.0.0.1", port)).await.unwrap());
                }
            }
        });
        Self { port, link }
    }

    pub async fn to_url(url: &str) -> Self {
        Self::to(url.rsplit(':').next().unwrap().parse().unwrap(), Duration::ZERO).await
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

async fn relay(client: TcpStream, target: u16, latency: Duration, mut state: watch::Receiver<Link>) {
    let Ok(server) = TcpStream::connect(("127.0.0.1", target)).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.into_split(), server.into_split());
    tokio::select! {
        biased;
        _ = state.wait_for(|link| *link != Link::Open) => {}
        _ = delayed(&mut from_client, &mut to_server, latency) => return,
        _ = tokio::io::copy(&mut from_server, &mut to_client) => return,
    }
    let _ = state.wait_for(|link| *link != Link::Hang).await;
}

async fn delayed(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin), latency: Duration) {
    let (sender, mut receiver) = mpsc::channel(1024);
    let read = async move {
        let mut buffer = vec![0; 32 * 1024];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = sender.send((Instant::now() + latency, buffer[..count].to_vec())).await;
        }
    };
    let write = async {
        while let Some((due, bytes)) = receiver.recv().await {
            sleep_until(due).await;
            let _ = to.write_all(&bytes).await;
        }
    };
    tokio::join!(read, write);
}
