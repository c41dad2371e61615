//! The service and its client as one program.

const USAGE: &str =
    "usage: kv MEMBER,MEMBER,... (serve MEMBER FOLDER | leader | get KEY | put KEY VALUE)";

#[tokio::main]
async fn main() -> kv::Result {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    let (members, command) = arguments.split_first().ok_or(USAGE)?;
    let members = Vec::from_iter(members.split(','));
    let client = kv::Client::new(&members)?;
    match *command {
        ["serve", address, folder] => kv::serve(address, &members, folder.as_ref()).await?,
        ["leader"] => println!("{}", kv::find_leader(&members).await?),
        ["get", key] => {
            println!("{}", client.get(key.into()).await?.ok_or("there is no such key")?)
        }
        ["put", key, value] => client.put(key.into(), value.into()).await?,
        _ => Err(USAGE)?,
    }
    Ok(())
}
