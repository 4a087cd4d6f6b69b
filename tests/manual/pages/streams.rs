use stayput::Yield;

type Token = String;

#[derive(Default)]
struct Model {
    position: usize,
}

impl Model {
    fn next_token(&mut self, prompt: &str) -> Option<Token> {
        self.position += 1;
        prompt.split(' ').nth(self.position - 1).map(Token::from)
    }
}

example!(1);

#[stayput::test]
async fn the_stream_runs_to_its_end() -> stayput::Result<()> {
    let model = Model::spawn().await?;
    example!(2);
    let model = Model::spawn().await?;
    let (mut stream, mut words) = (model.generate("Once upon"), Vec::new());
    while let Some(word) = stream.next().await {
        words.push(word?.await?);
    }
    assert_eq!(words, ["Once", "upon"]);
    Ok(())
}
