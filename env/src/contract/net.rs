use std::io::ErrorKind;
use std::time::Duration;

use bytes::Bytes;

use crate::{Connection, Env, FRAME_SIZE_MAX, Listener, Net};

const SHORT: Duration = Duration::from_millis(50);

pub(super) async fn check<E: Env>(env: &E) {
    let net = env.net();
    let mut listener = net.listen("127.0.0.1:0").await.unwrap();
    let address = listener.address().to_owned();
    assert_eq!(net.listen(&address).await.err().unwrap().kind(), ErrorKind::AddrInUse);
    assert!(env.timeout(SHORT, listener.accept()).await.is_err());
    let client = net.connect(&address).await.unwrap();
    let server = listener.accept().await.unwrap();
    assert!(env.timeout(SHORT, server.receive()).await.is_err());

    let oversized = client.send(vec![0; FRAME_SIZE_MAX + 1].into()).await;
    assert_eq!(oversized.unwrap_err().kind(), ErrorKind::InvalidInput);
    let frames = [0, 1, 300_000, 2].map(|len| Bytes::from(vec![len as u8; len]));
    for (from, to) in [(&client, &server), (&server, &client)] {
        for frame in &frames {
            let (sent, received) = tokio::join!(from.send(frame.clone()), to.receive());
            sent.unwrap();
            assert_eq!(received.unwrap().as_ref(), Some(frame), "frames arrive whole");
        }
    }

    let (block, mut sent) = (Bytes::from(vec![7; 1 << 20]), 0);
    while let Ok(result) = env.timeout(SHORT, client.send(block.clone())).await {
        result.unwrap();
        sent += 1;
        assert!(sent < 200, "a peer that does not read holds the sender back");
    }
    let drain = async {
        let mut blocks = 0;
        while server.receive().await.unwrap().unwrap() == block {
            blocks += 1;
        }
        blocks
    };
    let (last, blocks) = tokio::join!(client.send("last".into()), drain);
    last.unwrap();
    assert!((sent..=sent + 1).contains(&blocks), "a cancelled send is whole or absent");

    client.send("bye".into()).await.unwrap();
    drop(client);
    assert_eq!(server.receive().await.unwrap().unwrap(), "bye", "a close follows the last frame");
    assert_eq!(server.receive().await.unwrap(), None);
    let refused = async {
        while server.send("anyone?".into()).await.is_ok() {
            env.sleep(Duration::from_millis(1)).await;
        }
    };
    env.timeout(100 * SHORT, refused).await.unwrap();

    drop(listener);
    assert_eq!(net.connect(&address).await.err().unwrap().kind(), ErrorKind::ConnectionRefused);
}
