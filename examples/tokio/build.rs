//! Generates the gRPC service from the types of `src/proto.rs`, so that the build needs no `protoc`.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let methods = [
        ("execute", "Command", "Value"),
        ("vote", "Ballot", "Verdict"),
        ("replicate", "Entries", "Verdict"),
    ];
    let service = methods.into_iter().fold(
        Service::builder().name("Kv").package("kv"),
        |service, (name, input, output)| {
            let method = Method::builder()
                .name(name)
                .route_name(name)
                .input_type(format!("crate::proto::{input}"))
                .output_type(format!("crate::proto::{output}"))
                .codec_path("tonic_prost::ProstCodec");
            service.method(method.build())
        },
    );
    Builder::new().compile(&[service.build()]);
}
