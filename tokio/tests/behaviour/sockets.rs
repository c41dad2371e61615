use std::io::ErrorKind;
use std::time::Duration;

use super::tokio::io::{AsyncReadExt, AsyncWriteExt};
use super::tokio::net::{TcpListener, TcpStream, lookup_host};
use super::tokio::{self, spawn, time};

const A_WHILE: Duration = Duration::from_millis(300);

async fn pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (client, listener.accept().await.unwrap().0)
}

async fn rest_of(stream: &mut (impl AsyncReadExt + Unpin)) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).await.unwrap();
    text
}

cases! {
    async fn each_end_knows_the_others_address() {
        let (client, server) = pair().await;
        assert_eq!(client.local_addr().unwrap(), server.peer_addr().unwrap());
        assert_eq!(client.peer_addr().unwrap(), server.local_addr().unwrap());
        assert!(lookup_host("localhost:80").await.unwrap().all(|address| address.ip().is_loopback()));
    }

    async fn what_was_written_before_a_close_is_read_and_then_the_end_for_ever() {
        let (mut client, mut server) = pair().await;
        client.write_all(b"one").await.unwrap();
        client.write_all(b"two").await.unwrap();
        drop(client);
        assert_eq!(rest_of(&mut server).await, "onetwo");
        assert_eq!(server.read(&mut [0; 8]).await.unwrap(), 0);
        assert_eq!(server.read_u8().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }

    async fn writes_that_wait_are_read_as_one() {
        let (mut client, mut server) = pair().await;
        for byte in 0..4 {
            client.write_u8(byte).await.unwrap();
        }
        time::sleep(A_WHILE).await;
        assert_eq!(server.read(&mut [0; 8]).await.unwrap(), 4);
    }

    async fn a_half_closed_stream_still_reads() {
        let (mut client, mut server) = pair().await;
        client.write_all(b"question").await.unwrap();
        client.shutdown().await.unwrap();
        assert_eq!(client.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(rest_of(&mut server).await, "question");
        server.write_all(b"answer").await.unwrap();
        drop(server);
        assert_eq!(rest_of(&mut client).await, "answer");
    }

    async fn dropping_a_write_half_shuts_down_and_reuniting_does_not() {
        let (client, mut server) = pair().await;
        let (reader, writer) = client.into_split();
        let (mut reader, mut writer) = reader.reunite(writer).unwrap().into_split();
        writer.write_all(b"last").await.unwrap();
        drop(writer);
        assert_eq!(rest_of(&mut server).await, "last");
        server.write_u8(1).await.unwrap();
        assert_eq!(reader.read_u8().await.unwrap(), 1);
    }

    async fn the_first_write_to_a_closed_peer_succeeds_and_a_later_one_breaks() {
        let (mut client, server) = pair().await;
        drop(server);
        assert_eq!(rest_of(&mut client).await, "");
        client.write_all(b"lost").await.unwrap();
        time::sleep(A_WHILE).await;
        assert_eq!(client.write(b"late").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    }

    async fn closing_with_unread_data_resets_the_connection_once() {
        let (mut client, server) = pair().await;
        client.write_all(b"unread").await.unwrap();
        server.peek(&mut [0]).await.unwrap();
        drop(server);
        assert_eq!(client.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(client.write(b"late").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    }

    async fn a_writer_waits_for_its_reader_and_nothing_is_lost() {
        let (mut client, mut server) = pair().await;
        let (chunk, mut written) = (Vec::from_iter((0..=255_u8).cycle().take(40_192)), 0);
        while let Ok(count) = time::timeout(A_WHILE, client.write(&chunk[written % 256..])).await {
            written += count.unwrap();
            assert!(written < 1 << 30, "the writer never had to wait");
        }
        assert_eq!(client.try_write(b"x").unwrap_err().kind(), ErrorKind::WouldBlock);
        let writer = spawn(async move { client.write_all(&chunk[written % 256..][..256]).await });
        let mut all = Vec::new();
        server.read_to_end(&mut all).await.unwrap();
        writer.await.unwrap().unwrap();
        assert_eq!(all.len(), written + 256);
        assert!(all.iter().enumerate().all(|(index, byte)| *byte == index as u8));
    }

    async fn a_waiting_writer_hears_that_its_reader_has_gone() {
        let (mut client, server) = pair().await;
        let writer = spawn(async move {
            loop {
                if let Err(error) = client.write_all(&[0; 1 << 16]).await {
                    return error.kind();
                }
            }
        });
        time::sleep(A_WHILE).await;
        drop(server);
        assert_eq!(writer.await.unwrap(), ErrorKind::ConnectionReset);
    }

    async fn a_cancelled_read_or_accept_loses_nothing() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        assert!(time::timeout(A_WHILE, listener.accept()).await.is_err());
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut server = listener.accept().await.unwrap().0;
        let (mut received, mut buffer) = (Vec::new(), [0; 64]);
        for byte in 0..20 {
            client.write_u8(byte).await.unwrap();
            tokio::select! {
                count = server.read(&mut buffer) => received.extend_from_slice(&buffer[..count.unwrap()]),
                () = tokio::task::yield_now() => {}
            }
        }
        drop(client);
        server.read_to_end(&mut received).await.unwrap();
        assert_eq!(received, Vec::from_iter(0..20));
    }

    async fn a_peek_leaves_the_data_and_a_try_never_waits() {
        let (mut client, server) = pair().await;
        assert_eq!(server.try_read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        client.write_u8(9).await.unwrap();
        let (mut peeked, mut read) = ([0], Vec::new());
        server.peek(&mut peeked).await.unwrap();
        server.readable().await.unwrap();
        server.try_read_buf(&mut read).unwrap();
        assert_eq!((peeked, read), ([9], vec![9]));
    }

    async fn binding_and_connecting_fail_with_the_usual_kinds() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        assert_eq!(TcpListener::bind(address).await.unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(listener);
        assert_eq!(TcpStream::connect(address).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!(TcpStream::connect("no port").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
