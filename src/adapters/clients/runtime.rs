//! gRPC over the container runtime's socket. The caller encodes the messages.

use bytes::{Buf, BufMut};
use http::uri::PathAndQuery;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status};

pub async fn call(socket: &str, method: &str, request: Vec<u8>) -> Result<Option<Vec<u8>>, String> {
    let fail = |error: &(dyn std::error::Error + 'static)| {
        format!("{socket}: {}", crate::cause::root(error))
    };
    let endpoint = Endpoint::from_shared(format!("unix://{socket}")).map_err(|e| fail(&e))?;
    let mut client = Grpc::new(endpoint.connect().await.map_err(|e| fail(&e))?);
    client.ready().await.map_err(|e| fail(&e))?;
    let path = PathAndQuery::try_from(method).map_err(|e| fail(&e))?;
    match client.unary(Request::new(request), path, Verbatim).await {
        Ok(reply) => Ok(Some(reply.into_inner())),
        Err(status) if status.code() == Code::Unimplemented => Ok(None),
        Err(status) => Err(status.message().into()),
    }
}

struct Verbatim;

impl Codec for Verbatim {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, to: &mut EncodeBuf) -> Result<(), Status> {
        to.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining()).into()))
    }
}
